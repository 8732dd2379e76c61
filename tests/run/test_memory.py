from asr_core.run.memory import set_library_defaults


def test_the_users_own_allocator_settings_win(monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    set_library_defaults()
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    environment.clear()
    environment["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:64"
    set_library_defaults()
    assert "PYTORCH_CUDA_ALLOC_CONF" not in environment
