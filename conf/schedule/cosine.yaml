name: cosine
final_scale: 0.0
