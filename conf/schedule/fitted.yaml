name: fitted
final_scale: 0.02
