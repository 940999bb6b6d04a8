"""The speech example on the real whisper-tiny, against transformers. Needs the program espeak-ng."""

import importlib
import subprocess
from pathlib import Path

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

SENTENCES = {
    "en": "The children walk to school in the morning, and come home in the evening.",
    "de": "Guten Morgen, meine Damen und Herren. Heute ist das Wetter sehr schön.",
}
RATE = 16000


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("transcribe")


@pytest.fixture(scope="module")
def transcribe(example):
    return example.Transcriber(example.find_model(example.MODEL, example.MODEL_FILES))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    for language, sentence in SENTENCES.items():
        subprocess.run(["espeak-ng", "-v", language, "-w", folder / f"{language}.wav", sentence], check=True)
    return {language: folder / f"{language}.wav" for language in SENTENCES}


@pytest.fixture(scope="module")
def speech(example, recordings):
    return example.read_sound(recordings["en"])


@pytest.fixture(scope="module")
def reference(example):
    """A function from samples to transformers' transcript."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(example.MODEL)
    model = WhisperForConditionalGeneration.from_pretrained(example.MODEL).eval()

    def run(samples, language=None):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(features, language=language, task="transcribe")
        return processor.decode(tokens[0], skip_special_tokens=True).strip()

    return run


@pytest.mark.parametrize("bands", [80, 128])
def test_the_features_match_transformers(example, speech, bands):
    from transformers import WhisperFeatureExtractor
    from whisper import WINDOW_SAMPLES, log_mel

    expected = WhisperFeatureExtractor(bands)(speech, sampling_rate=RATE).input_features[0]
    features = log_mel(bg.asarray(np.pad(speech, (0, WINDOW_SAMPLES - len(speech)))), bands)
    np.testing.assert_allclose(features.numpy(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("spoken", "given"), [("en", None), ("de", None), ("de", "de")])
def test_the_transcript_equals_transformers(example, transcribe, reference, recordings, spoken, given):
    samples = example.read_sound(recordings[spoken])
    assert list(transcribe(samples, given)) == [reference(samples, given)]


def test_the_command_prints_the_words_with_no_eager_op(example, recordings, capsys):
    eager_ops = bg.stats().eager_ops
    example.main([str(recordings["en"])])
    assert "in the morning" in capsys.readouterr().out
    assert bg.stats().eager_ops == eager_ops


def test_a_token_is_one_call_that_compiles_nothing(transcribe, speech):
    tokens = transcribe.recognizer.tokens(speech)
    next(tokens)
    before, launches = bg.stats(), set()
    last = before.kernel_launches
    for _ in tokens:
        launches.add(bg.stats().kernel_launches - last)
        last = bg.stats().kernel_launches
    assert len(launches) == 1 and launches.pop() < 70
    assert (bg.stats().traces, bg.stats().kernels_compiled) == (before.traces, before.kernels_compiled)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_U8", 8000, 1),
        ("a.wav", "ULAW", 11025, 1),
        ("a.wav", "PCM_16", 16000, 2),
        ("a.wav", "PCM_24", 44100, 2),
        ("a.wav", "PCM_32", 96000, 1),
        ("Zoë 東京.WAV", "FLOAT", 48000, 6),
        ("a.flac", "PCM_16", 22050, 2),
    ],
)
def test_any_rate_width_and_channel_count_gives_the_same_samples(example, tmp_path, name, subtype, rate, channels):
    import soundfile

    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    # Only the last channel has the sound.
    soundfile.write(tmp_path / name, np.outer(tone(rate), np.eye(channels)[-1]), rate, subtype)
    samples = example.read_sound(tmp_path / name)
    np.testing.assert_allclose(samples[200:-200], tone(RATE)[200:-200] / channels, rtol=0, atol=0.02)


def test_a_long_recording_is_divided_at_a_pause_and_loses_nothing(example, transcribe, reference, speech):
    # A cut at 30 seconds would fall within the second sentence.
    samples = np.concatenate([speech, np.zeros(28 * RATE - len(speech), np.float32), speech])
    parts = list(example.split_at_pauses(samples))
    np.testing.assert_array_equal(np.concatenate(parts), samples)
    assert len(parts) == 2 and len(speech) < len(parts[0]) <= 28 * RATE
    lines = list(transcribe(samples))
    assert lines == [reference(part) for part in parts]
    assert all("in the morning" in line for line in lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"Minutes of the meeting\n" * 9, "cannot read"),
        (np.zeros(0), "holds no sound"),
        (np.zeros(RATE), "holds no sound"),
        (np.array([0.5, np.nan]), "NaN"),
    ],
    ids=["missing", "empty", "text", "no samples", "silence", "NaN"],
)
def test_a_file_without_sound_gives_one_message(example, tmp_path, capfd, content, message):
    import soundfile

    path = tmp_path / "talk.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        soundfile.write(path, content, RATE, "FLOAT")
    with pytest.raises(SystemExit) as stopped:
        example.main([str(path)])
    (line,) = capfd.readouterr().err.splitlines()
    assert stopped.value.code == 2 and message in line and "talk.wav" in line


def test_an_unknown_language_is_refused_with_the_known_ones(transcribe, speech):
    with pytest.raises(ValueError, match=r"no language 'english', only .*\ben\b"):
        list(transcribe(speech, "english"))
