"""Runs the recipes of docs/trainers.md as they stand there, with the line that compiles and without it."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import ampc
from support import relative_error

PAGE = Path(__file__).parents[3] / "docs/trainers.md"
COMPILES = 'compile(backend="ampc")'
LENGTHS = [9, 5, 7, 3, 12, 6, 4, 8, 10, 2, 7, 5]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()


def recipe(title):
    return re.search(rf"^## {title}.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]


def trained_weights(model):
    whole = {name: p.full_tensor() if hasattr(p, "full_tensor") else p for name, p in model.named_parameters()}
    return {name: p.detach().clone() for name, p in whole.items()}


def train(code, model, names):
    """The change of each weight that the recipe trains, and what `explain` says of the run if it compiles."""
    torch.manual_seed(1)
    model, before = copy.deepcopy(model), trained_weights(model)
    scope = {"model": model, **names}
    program = compile(code, str(PAGE), "exec")
    try:
        report = ampc.explain(exec, program, scope, quiet=True) if COMPILES in code else exec(program, scope)
    finally:
        # Accelerate's settings belong to the process, and may be chosen once.
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
    # An adapter's second factor is new, and starts at zero.
    after = {name: p for name, p in trained_weights(model).items() if name in before or "lora_B" in name}
    return {name: p - before.get(name, 0) for name, p in after.items()}, report


def compare(title, model, in_f32, **names):
    """The errors of ampc's updates and of PyTorch's own in 16 bits, against those of fp32, and ampc's shares."""
    code = recipe(title)
    eager = re.sub(rf"\w+\.{re.escape(COMPILES)}", "pass", code)
    assert in_f32[0] in eager
    exact, _ = train(eager.replace(*in_f32), model, names)
    (found, report), (narrow, _) = (train(each, model, names) for each in (code, eager))
    return relative_error(found, exact), relative_error(narrow, exact), report.compiled_share, report.narrow_share


def assert_as_eager(error, pytorchs_error, compiled_share, narrow_share):
    # Rounding alone gives large errors, through Adam's steps by the sign.
    assert error < min(1.5 * pytorchs_error, 0.3)
    assert compiled_share > 0.99
    assert narrow_share > 0.95


def llama(layers):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=layers, **sizes))


def bert():
    """Without dropout, whose masks differ from PyTorch's."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes, **rates))


def texts():
    return [{"input_ids": torch.randint(1, 50, (length,))} for length in LENGTHS]


def padded(examples):
    ids = torch.nn.utils.rnn.pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def labelled(examples):
    batch = padded(examples)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def loader(collate, examples=None):
    return torch.utils.data.DataLoader(examples or texts(), batch_size=4, collate_fn=collate)


def test_hugging_faces_trainer_with_lora():
    pytest.importorskip("peft")
    settings = {"use_cpu": True, "num_train_epochs": 1, "per_device_train_batch_size": 4, "disable_tqdm": True}
    names = {"dataset": texts(), "collator": padded, "settings": settings}
    assert_as_eager(*compare("Hugging Face", llama(1), ("bf16=True", "bf16=False"), **names))


def test_accelerate():
    pytest.importorskip("accelerate")
    assert_as_eager(*compare("Accelerate", bert(), ('"bf16"', '"no"'), loader=loader(labelled)))


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = bert()

        def forward(self, batch):
            return self.network(**batch).loss

        def training_step(self, batch):
            loss = self(batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    settings = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False}
    names = {"loader": loader(labelled), "settings": settings}
    assert_as_eager(*compare("Lightning", Classifier(), ('"bf16-mixed"', '"32-true"'), **names))


def test_timm():
    model = pytest.importorskip("timm").create_model("test_vit", num_classes=5, img_size=32, depth=2)
    batches = [(torch.randn(rows, 3, 32, 32), torch.randint(5, (rows,))) for rows in (16, 16, 12)]
    names = {"loader": batches, "criterion": F.cross_entropy, "device": torch.device("cpu")}
    assert_as_eager(*compare("timm", model, ("torch.bfloat16", "enabled=False"), **names))


def sharded(rank):
    torch.compiler.reset()
    model, examples = llama(2), texts() + texts()
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    names = {"loader": loader(padded, examples[rank * 12 :][:12]), "mesh": mesh}
    return compare("FSDP2", model, ("param_dtype=torch.bfloat16", "param_dtype=None"), **names)


def test_fsdp2(world_on):
    for figures in world_on("gloo").run(sharded):
        assert_as_eager(*figures)


def split_across_ranks(rank):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.compiler.reset()
    mesh, x = dist.device_mesh.init_device_mesh("cpu", (2,)), torch.randn(5, 8)
    layers = (torch.nn.Linear(8, 8) for _ in range(4))
    whole = torch.nn.Sequential(next(layers), next(layers), torch.nn.Tanh(), *layers)
    model = parallelize_module(copy.deepcopy(whole), mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    with pytest.warns(ampc.FallbackWarning, match="plain dense tensors"):
        torch.compile(model, backend="ampc")(x).square().sum().backward()
    whole(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor() if hasattr(ours, "full_tensor") else ours.grad, theirs.grad)


def test_tensor_parallelism_falls_back(world_on):
    world_on("gloo").run(split_across_ranks)
