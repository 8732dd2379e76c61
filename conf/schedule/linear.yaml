name: linear
final_scale: 0.0
