from dci_lightning.sweeps.scheduler import estimate_remaining_time, list_preloaded_modules


def test_the_remaining_time_accounts_for_concurrent_runs():
    assert estimate_remaining_time([60], remaining_count=32, slot_count=16).total_seconds() == 120
    assert estimate_remaining_time([30, 90], remaining_count=3, slot_count=1).total_seconds() == 180
    # So far, other machines have claimed every run.
    assert estimate_remaining_time([], remaining_count=3, slot_count=1).total_seconds() == 0


def test_only_the_encoders_in_use_are_preloaded():
    pairs = [("timm:resnet18", "tiny"), ("facebook/dinov2-small", "open_clip:RN50/openai")]
    modules = list_preloaded_modules({"model": {"encoders": {"vision": v, "text": t}}} for v, t in pairs)
    names = {name.rpartition(".")[2] for name in modules if name.startswith("dci_lightning.")}
    assert names == {"timm_vision", "transformers_text", "transformers_vision", "clip"}
