"""Programs that `torch.export` saved with a release, and modules that `torch.save` did, run forwards and backwards."""

from tests.compatibility.releases import FOLDER, RELEASES, in_fresh_process


def test_saved_programs_and_modules_in_a_fresh_process():
    assert in_fresh_process(FOLDER / "load_with_torch.py", *RELEASES).split() == [release.name for release in RELEASES]
