"""Each family in both frameworks against what AlgoPerf's own PyTorch model computes."""

import built_ins
import jax
import numpy as np
import pytest
import torch
from built_ins import EVAL
from models import as_numpy, norm
from numpy.random import RandomState
from trials import FRAMEWORKS

from timetrial.common import trees
from timetrial.datasets import pairs
from timetrial.datasets.graphs import batches
from timetrial.workloads import families
from timetrial.workloads.families.speech import metrics
from timetrial.workloads.families.translation.jax import Transformer
from timetrial.workloads.jax.layers import Pass

#: Absolute for the loss and the outputs, and relative for the whole gradient's norm and each one's.
TOLERANCES = {
    "imagenet_resnet": (2e-5, 2e-5, 5e-4, 1e-2),
    "imagenet_vit": (2e-5, 2e-5, 1e-4, 1e-4),
    "fastmri": (1e-5, 5e-5, 5e-4, 3e-3),
    "criteo1tb": (2e-5, 5e-5, 1e-3, 1e-3),
    "ogbg": (2e-5, 2e-5, 1e-3, 1e-3),
    "wmt": (2e-5, 5e-5, 1e-4, 2e-4),
    "librispeech_conformer": (5e-5, 2e-4, 2e-4, 5e-4),
    "librispeech_deepspeech": (5e-5, 2e-4, 2e-4, 5e-4),
}


class Images:
    def __init__(self, workload, case):
        self.workload, self.case, self.seed, self.rows = workload, case, case["seed"], case["batch"]
        self.shape, self.is_jax = workload.task.config, built_ins.is_jax(workload)

    def batch(self):
        size = self.shape.image_size
        images = RandomState(self.seed - 1).standard_normal((self.rows, 3, size, size))
        labels = RandomState(self.seed - 2).randint(0, self.shape.classes, self.rows)
        inputs = images.transpose(0, 2, 3, 1) if self.is_jax else images
        return built_ins.as_given(self.workload, {"inputs": inputs, "targets": labels})

    def shown(self, outputs):
        return outputs[0, :8]

    def check_more(self, model, batch, outputs):
        workload, case = self.workload, self.case
        if "running_mean" in case:
            path = f"BottleneckResNetBlock_{sum(self.shape.blocks[:3])}/BatchNorm_1"
            for key, found in self.running(model, "layer4.0.bn2", path).items():
                assert found == pytest.approx(case[key], abs=2e-5)
            assert self.eval_loss(model, batch) == pytest.approx(case["eval_mean_loss"], abs=2e-5)
        else:
            hot = np.eye(self.shape.classes)[as_numpy(batch["targets"]).astype(int)]
            mixed = built_ins.as_given(
                workload, {"targets": 0.75 * hot + 0.25 * np.roll(hot, 1, 0)}
            )
            loss = float(built_ins.mean_loss(workload, outputs, mixed, 0.1))
            assert loss == pytest.approx(case["mean_loss_mixed_smoothing_0_1"], abs=2e-5)

    def running(self, model, name, path):
        if self.is_jax:
            held = built_ins.flat(model[1]["batch_stats"])
            return {
                f"running_{key}": as_numpy(held[f"{path}/{key}"])[:4] for key in ("mean", "var")
            }
        buffers = model[0].get_submodule(name).named_buffers()
        return {key: as_numpy(value)[:4] for key, value in buffers if key.startswith("running")}

    def eval_loss(self, model, batch):
        outputs = built_ins.outputs_of(self.workload, model, batch, EVAL)
        return float(built_ins.mean_loss(self.workload, outputs, batch))

    def scores(self, outputs, batch):
        return trees.apply(
            np.asarray, self.workload.model.eval_outputs(self.workload.model.loss, outputs, batch)
        )


class Slices(Images):
    def batch(self):
        size = (self.rows, self.case["height"], self.case["width"])
        inputs, noise = (RandomState(self.seed - n).standard_normal(size) for n in (1, 2))
        given = {
            key: np.float32(self.case[key]) for key in ("weights", "mean", "std", "volume_max")
        }
        return self.workload.to_device(given | {"inputs": inputs, "targets": inputs + 0.5 * noise})

    def shown(self, outputs):
        return outputs[0, -1, :8]

    def check_more(self, model, batch, outputs):
        assert self.scores(batch["inputs"], batch)["ssim"] == pytest.approx(
            self.case["ssim"], abs=1e-5
        )


class Clicks(Images):
    def batch(self):
        dense = np.log1p(RandomState(self.seed - 1).randint(0, 100, (self.rows, 13)))
        ids = RandomState(self.seed - 2).randint(0, 40_000_000, (self.rows, 26))
        labels = np.float32(RandomState(self.seed - 3).randint(0, 2, self.rows))
        return self.workload.to_device({"inputs": np.hstack((dense, ids)), "targets": labels})

    def shown(self, outputs):
        return outputs[:8, 0]

    def check_more(self, model, batch, outputs):
        as_columns = {
            "targets": batch["targets"][:, None],
            "weights": batch["targets"][:, None] * 0 + 1,
        }
        loss = float(built_ins.mean_loss(self.workload, outputs, as_columns, smoothing=0.1))
        assert loss == pytest.approx(self.case["mean_loss"], abs=2e-5)


class Graphs(Images):
    def batch(self):
        draws, graphs = RandomState(self.seed - 1), []
        for _ in range(self.rows):
            n = draws.randint(5, 26)
            nodes, bonds = draws.randint(0, 8, (n, 9)), draws.randint(0, 4, (n + 2, 3))
            ends, u = draws.randint(0, n, (n + 2, 2)), draws.random_sample(128)
            labels = np.select([u < 0.25, u < 0.6], [1, 0], np.nan)
            graphs.append(batches.Graph(nodes, bonds, ends, labels))
        return self.workload.to_device(
            batches.Graphs(batches.as_arrays(graphs)).read_fixed(range(self.rows))
        )

    def check_more(self, model, batch, outputs):
        figures = self.workload.task.compute_metrics(None, self.scores(outputs, batch))
        for key in ("accuracy", "mean_average_precision"):
            assert figures[key] == pytest.approx(self.case[key], abs=1e-6)


class Sentences(Images):
    def arrays(self):
        batch, length = {}, self.case["length"]
        for n, (side, key) in enumerate({"inputs": "source", "targets": "target"}.items(), 1):
            ids = RandomState(self.seed - n).randint(3, self.shape.vocab_size, (self.rows, length))
            positions, segments = np.zeros((2, *ids.shape), int)
            for row, sizes in enumerate(map(np.array, self.case[f"{key}_lengths"])):
                ids[row, sizes.cumsum() - 1], ids[row, sizes.sum() :] = 2, 0
                positions[row, : sizes.sum()] = pairs._counting(sizes)
                segments[row, : sizes.sum()] = np.arange(1, len(sizes) + 1).repeat(sizes)
            batch |= {side: ids, f"{side}_position": positions, f"{side}_segmentation": segments}
        return batch

    def batch(self, arrays=None):
        arrays = arrays or self.arrays()
        return self.workload.to_device(arrays | {"weights": np.int32(arrays["targets"] > 0)})

    def shown(self, outputs):
        return outputs[0, sum(self.case["target_lengths"][0]) - 1, :8]

    def check_more(self, model, batch, outputs):
        packed = self.arrays()
        firsts = self.batch(
            {s: packed[s] * (packed[f"{s}_segmentation"] == 1) for s in ("inputs", "targets")}
        )
        assert self.eval_loss(model, firsts) == pytest.approx(self.case["unpacked_loss"], abs=2e-5)
        if "beam" not in self.case:
            return
        if self.is_jax:
            network = Transformer(self.shape, Pass(None), model[0])
            found = jax.jit(network.translate, static_argnums=1)(firsts["inputs"], 12)
        else:
            with torch.no_grad():
                found = model[0].translate(firsts["inputs"], 12)
        assert found.tolist() == self.case["beam"]


class Speech(Images):
    def batch(self):
        case, times = self.case, np.arange(self.case["samples"])
        z = RandomState(self.seed - 1).standard_normal((self.rows, len(times)))
        audio = np.rint(2000 * z * (1.1 + np.sin(times / 500)))
        ids = RandomState(self.seed - 2).randint(
            1, self.shape.vocab_size, (self.rows, case["label_width"])
        )
        samples, tokens = np.array(case["audio_lengths"]), np.array(case["label_lengths"])
        return self.workload.to_device(
            {"inputs": (audio, samples), "targets": (np.float32(ids), tokens)}
        )

    def shown(self, outputs):
        logits, paddings = outputs
        return logits[-1, int((1 - paddings[-1]).sum()) - 1, :8]

    def check_more(self, model, batch, outputs):
        case, name = self.case, self.case["running"]["module"]
        losses = self.workload.loss_fn(batch["targets"], outputs)["per_example"]
        assert as_numpy(losses) == pytest.approx(case["per_example"], abs=5e-4)
        path = self.workload.model.parameters.leaves
        path = next(
            p for p, leaf in path.items() if leaf.sources == (f"{name}.bias",)
        ).removesuffix("/bias")
        for (key, found), allowed in zip(
            self.running(model, name, path).items(), (5e-8, 3e-7), strict=True
        ):
            assert found == pytest.approx(case["running"][key], abs=allowed)
        scores = self.scores(built_ins.outputs_of(self.workload, model, batch, EVAL), batch)
        assert scores["loss"].sum() / scores["tokens"].sum() == pytest.approx(
            case["eval_loss"], abs=5e-5
        )
        assert [metrics.collapse(row) for row in scores["paths"].tolist()] == case["decoded"]


RECIPES = dict(
    zip(
        TOLERANCES, (Images, Images, Slices, Clicks, Graphs, Sentences, Speech, Speech), strict=True
    )
)


def cases():
    for name in RECIPES:
        for size in built_ins.values(name)["cases"]:
            for framework in FRAMEWORKS:
                is_quick = size == "small" and framework == "pytorch"
                yield pytest.param(
                    name, size, framework, marks=() if is_quick else pytest.mark.slow
                )


@pytest.mark.parametrize(("name", "size", "framework"), list(cases()))
def test_the_values_are_algoperfs(name, size, framework):
    case, (of_loss, of_outputs, of_norm, of_norms) = (
        built_ins.values(name)["cases"][size],
        TOLERANCES[name],
    )
    no_masks = {"time_mask_count": 0, "freq_mask_count": 0} if RECIPES[name] is Speech else {}
    workload = built_ins.build(name, framework, case["config"] | no_masks)
    recipe, model = (
        RECIPES[name](workload, case),
        built_ins.reference_weights(workload, case["seed"]),
    )
    batch = recipe.batch()
    outputs, slopes, model = built_ins.train_pass(workload, workload.with_weights(model), batch)

    for key, smoothing in (("mean_loss", 0), ("mean_loss_smoothing_0_1", 0.1)):
        if key in case:
            loss = float(built_ins.mean_loss(workload, outputs, batch, smoothing))
            assert loss == pytest.approx(case[key], abs=of_loss)
    if "n_valid_examples" in case:
        losses = workload.loss_fn(batch["targets"], outputs, batch["weights"])
        assert losses["n_valid_examples"] == case["n_valid_examples"]
    expected = case.get("logits") or case["outputs"]
    assert as_numpy(recipe.shown(outputs)) == pytest.approx(expected, abs=of_outputs)
    whole = case.get("grad_norm_one_lstm_bias" if recipe.is_jax else None, case["grad_norm"])
    assert norm(*slopes.values()) == pytest.approx(whole, rel=of_norm)
    if recipe.is_jax:
        slopes = built_ins.in_pytorch(workload, slopes, case["grad_norms"])
    else:
        assert [(n, list(g.shape)) for n, g in slopes.items()] == list(case["tensors"].items())
    assert {n: norm(slopes[n]) for n in case["grad_norms"]} == pytest.approx(
        case["grad_norms"], rel=of_norms
    )
    recipe.check_more(model, batch, outputs)


@pytest.mark.parametrize("name", RECIPES)
def test_the_full_case_is_the_built_in_model(name):
    shape, config = (
        families.built_in()[name].config,
        built_ins.values(name)["cases"]["full"]["config"],
    )
    config |= {"vocab_size": 2**22} if name == "criteo1tb" else {}
    assert (
        type(shape)(
            **vars(shape) | {k: tuple(v) if type(v) is list else v for k, v in config.items()}
        )
        == shape
    )
