"""Times models on the `onnxruntime` device against ONNX Runtime used directly.

    python benchmarks/onnxruntime_models.py [minilm minilm-batch resnet vit decode]

The direct run is PyTorch's own export, which needs `onnxscript`, in a default session whose threads
stop spinning between runs as the plugin's do. Runs alternate, and each figure is a median.
"""

import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import onnxruntime
import phisdk.graph
import phisdk.torch
from phisdk_onnxruntime import providers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "minilm": (MINILM, lambda: torch.randint(1000, (1, 16))),
    "minilm-batch": (MINILM, lambda: torch.randint(1000, (16, 128))),
    "resnet": ("microsoft/resnet-50", lambda: torch.randn(1, 3, 224, 224)),
    "vit": ("google/vit-base-patch16-224", lambda: torch.randn(1, 3, 224, 224)),
}
SECONDS = 6
TOKENS = 24


class Pooled(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, x):
        return self.model(x).pooler_output


def direct_session(model, x):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (x,), path, input_names=["x"], external_data=False, verbose=False)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def median_milliseconds(*calls):
    samples, deadline = [[] for _ in calls], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in samples]


def compare(case, device):
    name, make_input = CASES[case]
    model, x = Pooled(name).eval(), make_input()
    session, given = direct_session(model, x), x.to(device)
    compiled = torch.compile(copy.deepcopy(model).to(device), backend="phisdk", dynamic=False)
    with phisdk.graph.explain() as explanation:
        difference = (compiled(given).cpu() - model(x)).abs().max().item()
    launches = sum(program.launches for program in explanation.programs)
    feed = {"x": x.numpy()}
    ours, direct = median_milliseconds(lambda: compiled(given), lambda: session.run(None, feed))
    print(
        f"{case:<13} {ours:7.2f} ms, direct {direct:7.2f} ms, ratio {ours / direct:.2f}; "
        f"{launches} launch(es), {difference:.1e} from PyTorch"
    )


def decode(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    model.forward = torch.compile(model.forward, backend="phisdk")
    prompt = torch.randint(1000, (1, 8)).to(device)
    model.generate(prompt, max_new_tokens=4, do_sample=False)
    for lengths in ("new", "known"):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        each = 1000 * (time.perf_counter() - start) / TOKENS
        print(f"{'decode':<13} {each:7.2f} ms a token at {lengths} lengths")


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = phisdk.torch.device(f"onnxruntime:{providers().index('CPUExecutionProvider')}")
    torch.manual_seed(0)
    for case in sys.argv[1:] or [*CASES, "decode"]:
        torch.compiler.reset()
        with torch.no_grad():
            decode(device) if case == "decode" else compare(case, device)


if __name__ == "__main__":
    main()
