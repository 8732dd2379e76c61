name: custom
target: asr_core.optim.Muon
