name: moam
