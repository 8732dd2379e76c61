name: gloam
