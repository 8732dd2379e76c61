name: noam
