"""Files that applications ship compile, save, load and run at three sizes, and give ONNX Runtime's results."""

import numpy as np
import pytest
from onnx_models import assert_close

import brograph as bg
import brograph.onnx
from benchmarks.deployed import FILES, media
from benchmarks.peers import onnxruntime_session

pytestmark = pytest.mark.peers


def names(original, by_spectrogram):
    return [
        name for name, each in FILES.items() if (bool(each.original), each.by_spectrogram) == (original, by_spectrogram)
    ]


def feeds_of(deployed):
    try:
        deployed.file()
    except ImportError as error:
        if "rapidocr" not in str(error):
            raise
        pytest.skip("RapidOCR needs a Python before 3.13")
    return [make() for make in deployed.sizes.values()]


def ours(file, feeds, folder):
    artifact = folder / "model.bgx"
    brograph.onnx.load(file).compile().save(artifact)
    program, before = bg.load(artifact, compile=False), bg.stats()
    results = [[each.numpy() for each in program(**feed)] for feed in feeds]
    assert (bg.stats().eager_ops, bg.stats().kernels_compiled) == (before.eager_ops, before.kernels_compiled)
    artifact.unlink()
    return results


def theirs(file, feeds):
    def as_array(result):
        return np.float32([list(row.values()) for row in result]) if isinstance(result, list) else result

    session = onnxruntime_session(file)
    return [list(map(as_array, session.run(None, feed))) for feed in feeds]


def decibels_apart(results, others):
    assert all(np.isfinite(audio).all() for (audio,) in results)
    pairs = zip(results, others, strict=True)
    return np.mean([np.abs(media.spectrogram(a) - media.spectrogram(b)).mean() for (a,), (b,) in pairs])


def distance(results, others):
    """Of the first outputs, at all sizes together."""
    assert [[each.shape for each in run] for run in results] == [[each.shape for each in run] for run in others]
    return np.linalg.norm([np.linalg.norm(a[0] - b[0]) for a, b in zip(results, others, strict=True)])


@pytest.mark.parametrize("name", names(original=False, by_spectrogram=False))
def test_a_float_file_matches(name, tmp_path):
    feeds, file = feeds_of(FILES[name]), FILES[name].file()
    for results, expected in zip(ours(file, feeds, tmp_path), theirs(file, feeds), strict=True):
        assert expected[0].size
        assert_close(results, expected, 1e-3)


@pytest.mark.parametrize("name", names(original=False, by_spectrogram=True))
def test_speech_whose_phase_depends_on_rounding_has_the_same_spectrogram(name, tmp_path):
    feeds, file = feeds_of(FILES[name]), FILES[name].file()
    results, expected = ours(file, feeds, tmp_path), theirs(file, feeds)
    assert [audio.shape for (audio,) in results] == [audio.shape for (audio,) in expected]
    assert decibels_apart(results, expected) <= 2


@pytest.mark.parametrize("name", [name for name, each in FILES.items() if each.original])
def test_a_narrow_file_is_as_close_to_its_original_as_in_onnx_runtime(name, tmp_path):
    deployed = FILES[name]
    feeds, file, apart = feeds_of(deployed), deployed.file(), decibels_apart if deployed.by_spectrogram else distance
    exact = theirs(deployed.original(), feeds)
    found, theirs_found = apart(ours(file, feeds, tmp_path), exact), apart(theirs(file, feeds), exact)
    print(f"{name}: {found:.4g} from the original, and ONNX Runtime {theirs_found:.4g}")
    assert found <= 1.25 * theirs_found
