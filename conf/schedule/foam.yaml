name: foam
