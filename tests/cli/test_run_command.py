"""`phisdk run`, on small models saved in a folder and on pretrained ones."""

import json
import os
import re
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")
Image = pytest.importorskip("PIL.Image")

from phisdk.cli.models.inputs import read_audio, read_image
from support.compiling import require_cc

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "new", "café", "is", "useful"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(factory, *parts):
    folder = factory.mktemp("model")
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS), intermediate_size=32, max_position_embeddings=16, **SMALL
    )
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, strip_accents=False)
    return saved(tmp_path_factory, transformers.BertForMaskedLM(config), tokenizer)


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, intermediate_size=32, id2label={0: "[red]", 1: "[/b]"}, **SMALL
    )
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    return saved(tmp_path_factory, transformers.ViTForImageClassification(config), processor)


@pytest.fixture(scope="module")
def audio_model(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        conv_dim=[4] * 7, intermediate_size=32, num_conv_pos_embedding_groups=2, **SMALL
    )
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return saved(tmp_path_factory, transformers.Wav2Vec2Model(config), extractor)


@pytest.fixture(scope="module")
def roberta(tmp_path_factory, text_model):
    """It has 16 positions, of which the first two are never used."""
    config = transformers.RobertaConfig(
        vocab_size=len(WORDS), intermediate_size=32, max_position_embeddings=16, **SMALL
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model)
    return saved(tmp_path_factory, transformers.RobertaForMaskedLM(config), tokenizer)


def test_a_folder_runs_on_sim_by_default(cli, text_model):
    done = cli("run", text_model, "--json")
    report = done.report
    assert (done.status, report["place"], report["fallbacks"]) == (0, "sim:0", {})
    assert report["difference"] < 1e-5
    assert report["launches"] > 0 < report["bytes_moved"]


def test_the_report_names_triton_kernels_and_gives_warm_times(cli, text_model):
    pytest.importorskip("triton")
    require_cc()
    report = cli("run", text_model, "--place", "cc", "--json").report
    assert report["matches"] and report["kernels"]["triton_attention"] == SMALL["num_hidden_layers"]
    shown = cli("run", text_model, "--place", "cc").out
    assert "triton_attention" in shown and re.search(r"warm run .* ms; PyTorch took .* ms", shown)


def test_labels_are_shown_as_they_are(cli, image_model):
    done = cli("run", image_model, "--place", " SIM : 1 ")
    assert done.status == 0
    assert all(text in done.out for text in ("[red]", "[/b]", "on sim:1"))


def test_a_text_file_as_notepad_saves_it_gives_the_same_answer(cli, text_model, tmp_path):
    (tmp_path / "text.txt").write_bytes("\ufeffa new café\r\nis [MASK]\r\n".encode())
    from_file = cli("run", text_model, "--text-file", tmp_path / "text.txt", "--json")
    typed = cli("run", text_model, "--text", "a new café is [MASK]", "--json")
    assert from_file.report["answer"] == typed.report["answer"]


def test_fallbacks_are_reported_and_ranked(cli, text_model, tmp_path):
    tools = ["--profile", "--next", "--check-numerics", "--trace", tmp_path / "trace.json"]
    report = cli("run", text_model, "--place", "sim_xpu", *tools, "--json").report
    assert report["matches"] and report["numerics"]["ok"]
    assert "layer_norm" in report["fallbacks"]
    assert "layer_norm" in [row["op"] for row in report["profile"]["missing_kernels"]]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    shown = cli("run", text_model, "--place", "sim_xpu", *tools).out
    assert all(text in shown for text in ("Profile", "What to write next", "agree"))


def test_a_compiled_run_launches_less_and_explains_itself(cli, text_model, tmp_path):
    eager = cli("run", text_model, "--json").report
    report = cli("run", text_model, "--html", tmp_path / "page.html", "--json").report
    assert report["compiled"] and report["matches"]
    assert sum(program["launches"] for program in report["programs"]) <= eager["launches"]
    assert "matmul" in (tmp_path / "page.html").read_text()
    assert "matmul" in cli("run", text_model, "--explain").out


def test_a_wrong_kernel_fails_the_run_and_is_named(cli, text_model, register, tmp_path):
    import phisdk
    from phisdk_sim import SimDevice

    backend = phisdk.Backend("careless", SimDevice, api=1)

    @backend.kernel("gelu")
    def gelu(ctx, out, x):
        ctx.device.launch("gelu", np.copyto, ctx.device.view(out), ctx.device.view(x))

    register(backend)
    script = tmp_path / "bad op.py"
    done = cli("run", text_model, "--place", "careless", "--reproducer", script, "--json")
    assert (done.status, done.report["matches"]) == (1, False)
    assert done.report["numerics"]["first"]["op"] == "gelu"
    assert script.exists()


def test_a_models_own_code_is_never_run(cli, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    done = cli("run", tmp_path)
    assert done.status == 2
    assert "never runs" in done.err
    assert not (tmp_path / "ran").exists()


def test_bad_input_names_the_cause(cli, text_model, image_model, audio_model, roberta, tmp_path):
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    soundfile.write(tmp_path / "click.wav", np.zeros(160), 16_000)
    soundfile.write(tmp_path / "nan.wav", np.full(999, np.nan), 16_000, "FLOAT")
    Image.fromarray(np.float32([[0, np.nan]])).save(tmp_path / "nan.tiff")
    for args, cause in [
        ([tmp_path / "missing"], "cannot load the model"),
        ([text_model, "--text", " "], "empty"),
        ([text_model, "--text", "a " * 30], "32 tokens"),
        ([text_model, "--text-file", tmp_path / "latin.txt"], "UTF-8"),
        ([text_model, "--text", os.fsdecode(b"caf\xe9")], "character 4 of --text"),
        ([text_model, "--tolerance", "nan"], "--tolerance"),
        ([roberta, "--text", "a " * 13], "takes 14"),
        ([audio_model, "--audio", tmp_path / "click.wav"], "0.01 s of audio"),
        ([audio_model, "--audio", tmp_path / "nan.wav"], "not finite"),
        ([image_model, "--image", tmp_path / "nan.tiff"], "not finite"),
        ([text_model, "--image", tmp_path / "latin.txt"], "takes text, not image"),
        ([image_model, "--image", tmp_path / "latin.txt"], "as an image"),
        ([image_model, "--image", tmp_path / "missing.png"], "No such file"),
    ]:
        done = cli("run", *args)
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
        assert cause in done.err


def test_text_at_a_models_limit_runs(cli, roberta):
    assert cli("run", roberta, "--text", "a " * 12, "--json").report["matches"]


def test_only_an_audio_file_needs_soundfile(cli, text_model, audio_model, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert cli("run", text_model, "--json").report["matches"]
    done = cli("run", audio_model, "--audio", tmp_path / "a.wav")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "needs soundfile" in done.err


def test_images_read_as_a_viewer_shows_them(tmp_path):
    upright = np.array([[0, 80, 160], [240, 40, 255]], np.uint8)
    grey, turned = Image.fromarray(upright), Image.Exif()
    turned[0x0112] = 6
    clear_where_white = np.dstack([upright % 255, 255 * (upright < 255)]).astype(np.uint8)
    grey.save(tmp_path / "grey.png")
    grey.convert("P").save(tmp_path / "palette.GIF")
    grey.convert("CMYK").save(tmp_path / "print.tiff")
    grey.rotate(90, expand=True).save(tmp_path / "phone.png", exif=turned)
    Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    deep = upright.astype(np.uint16) * 257
    Image.fromarray(deep).save(tmp_path / "deep.pgm")
    Image.fromarray(deep.astype(">u2")).save(tmp_path / "big-endian.tiff")
    Image.fromarray(~deep).save(tmp_path / "white is zero.tiff", tiffinfo={262: 0})
    ten_bits = np.rint(upright * (1023 / 255)).astype(">u2")
    (tmp_path / "ten bits.pgm").write_bytes(b"P5 3 2 1023\n" + ten_bits.tobytes())
    for scale in (1, 257, 2**23):
        Image.fromarray(upright.astype(np.int32) * scale).save(tmp_path / f"times {scale}.tiff")
    Image.fromarray(upright.astype(np.int32) * 9 - 1000).save(tmp_path / "signed.tiff")
    Image.fromarray(np.float32(upright / 255)).save(tmp_path / "float.tiff")
    Image.fromarray(np.float32(upright * 1e3)).save(tmp_path / "large float.tiff")
    Image.fromarray(clear_where_white).save(tmp_path / "clear.png")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_image(path), np.dstack([upright] * 3), path.name)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 44_100), ("a.FLAC", 48_000), ("a.wav", 8000)])
def test_audio_is_mixed_down_and_resampled(tmp_path, name, rate):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, np.stack([2 * tone(rate), 0 * tone(rate)], 1), rate)
    samples = read_audio(tmp_path / name, 16_000)
    np.testing.assert_allclose(samples[100:-100], tone(16_000)[100:-100], atol=2e-3)


@pytest.mark.models
@pytest.mark.parametrize("any_place", ["sim", "gpu_interp"], indirect=True)
def test_minilm_is_within_1e_4_with_no_fallback(cli, any_place):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    report = cli("run", model, "--place", any_place, "--json").report
    assert report["difference"] <= 1e-4
    assert report["fallbacks"] == {}


@pytest.mark.models
@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "microsoft/resnet-50", "openai/whisper-tiny"]
)
def test_each_kind_of_input_has_a_default(cli, model):
    report = cli("run", model, "--json").report
    assert (report["matches"], report["fallbacks"]) == (True, {})
