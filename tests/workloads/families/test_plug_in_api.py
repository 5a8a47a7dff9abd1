"""The names, types and properties that AlgoPerf's plug-ins see, and mistakes in a workload file."""

import math

import built_ins
import family_samples as samples
import numpy as np
import plugin_kit
import pytest
import trials
from trials import FRAMEWORKS

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.workloads import families, registry

ATTENTION = "MultiHeadDotProductAttention"
#: The parameters in JAX, the output layer in each framework, and a sample of JAX's leaves.
FACTS = {
    "imagenet_resnet": (25_557_032, "fc", "Dense_0", {
        "Conv_init/kernel": ((7, 7, 3, 64), "CONV_WEIGHT"),
        "BottleneckResNetBlock_13/BatchNorm_proj/scale": ((2048,), "BATCH_NORM_SCALE"),
    }),
    "imagenet_vit": (22_122_472, "head", "head", {
        f"Transformer/encoderblock_11/{ATTENTION}_1/key/bias": ((6, 64), "ATTENTION_BIAS"),
        f"Transformer/encoderblock_0/{ATTENTION}_1/out/kernel": ((6, 64, 384), "ATTENTION_OUT"),
    }),
    "fastmri": (7_756_097, "up_conv.3.1", "Conv_0", {
        "TransposeConvBlock_0/ConvTranspose_0/kernel": ((2, 2, 512, 256), "CONV_WEIGHT"),
        "ConvBlock_5/Conv_0/kernel": ((3, 3, 512, 256), "CONV_WEIGHT"),
    }),
    "criteo1tb": (539_267_457, "top_mlp.9", "Dense_7", {
        "embedding_table": ((2**22, 128), "EMBEDDING"),
        "Dense_3/kernel": ((506, 1024), "WEIGHT"),
    }),
    "ogbg": (3_554_176, "decoder", "Dense_15", {
        "node_embedding/kernel": ((9, 256), "EMBEDDING"),
        "Dense_2/kernel": ((640, 256), "WEIGHT"),
    }),
    "wmt": (133_521_408, "shared_embedding", "shared_embedding", {
        f"decoder/encoderdecoderblock_5/{ATTENTION}_1/key/kernel": ((1024, 16, 64), "ATTENTION_K"),
        "decoder/encoderdecoder_layernorm/scale": ((1024,), "LAYER_NORM_SCALE"),
    }),
    "librispeech_conformer": (32_321_792, "lin", "Dense_0", {
        "ConformerBlock_3/ConvolutionBlock_0/Conv_0/kernel": ((5, 1, 512), "CONV_WEIGHT"),
        "ConformerBlock_0/ConvolutionBlock_0/Dense_2/kernel": ((512, 512), "CONV_WEIGHT"),
    }),
    "librispeech_deepspeech": (18_381_312, "lin", "Dense_0", {
        "BatchRNN_5/LSTM_0/LSTM/LSTMSequenceEncoder_1/cell/if/kernel": ((512, 256), "WEIGHT"),
        "BatchRNN_0/LSTM_0/LSTM/LSTMSequenceEncoder_0/cell/hg/bias": ((256,), "BIAS"),
    }),
}  # fmt: skip


@pytest.mark.parametrize("name", FACTS)
def test_parameters_have_algoperfs_names(name):
    count, output_name, output_path, leaves = FACTS[name]
    ours, theirs = (registry.get_workload(name, framework) for framework in ("jax", "pytorch"))
    shapes, types = built_ins.flat(ours.param_shapes), built_ins.flat(ours.model_params_types)
    assert ours.parameter_count == count
    assert {path: (shapes[path].shape_tuple, types[path].name) for path in leaves} == leaves
    assert [key for key in ours.param_shapes if ours.is_output_params(key)] == [output_path]
    outputs = {
        key.rpartition(".")[0] for key in theirs.param_shapes if theirs.is_output_params(key)
    }
    assert outputs == {output_name}


def test_a_workload_has_algoperfs_properties_without_its_data():
    workload = registry.get_workload("imagenet_vit", "pytorch")
    sizes = (
        "num_train_examples",
        "num_eval_train_examples",
        "num_validation_examples",
        "num_test_examples",
    )
    assert [getattr(workload, name) for name in sizes] == [1_281_167, 51_200, 50_000, 10_000]
    assert (workload.resize_size, workload.center_crop_size, workload.eval_batch_size) == (
        256,
        224,
        2048,
    )
    assert workload.has_reached_test_target({"test/accuracy": 0.652})
    assert not workload.has_reached_test_target({"test/accuracy": 0.6518, "validation/accuracy": 1})


@pytest.mark.parametrize(
    ("name", "tensor", "std", "largest"),
    [
        ("mnist_resnet", "layer3.0.conv2.weight", 576**-0.5, 2 / 0.87962566 * 576**-0.5),
        ("mnist_resnet", "layer3.0.bn3.weight", 0, 0),
        ("mnist_vit", "head.weight", 0, 0),
        (
            "cmudict_transformer",
            "encoder.encoder.layers.0.self_attn.in_proj.weight",
            128**-0.5,
            (6 / 256) ** 0.5,
        ),
        ("flights_dlrm", "embedding_chunk_3", (12 * 2**13) ** -0.5, 2**-6.5),
    ],
)
def test_weights_start_as_algoperfs(name, tensor, std, largest):
    values = dict(families.built_in()[name].config.param_spec().initial_weights([0, 1]))[tensor]
    assert (values.std(), abs(values).max()) == pytest.approx((std, largest), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("family", samples.TINY)
def test_a_plug_in_written_for_algoperf_trains_it(lab, family):
    """With stock calls, its own shardings and a traced dropout rate."""
    stateful = """
def update_params(workload, current_param_container, model_state, batch, optimizer_state, rng,
                  **unused):
    def train_step(state, params, model_state, batch, rng, dropout):
        def loss(params):
            logits, new = workload.model_fn(params, batch, model_state, spec.ForwardPassMode.TRAIN,
                                            rng, update_batch_norm=True, dropout_rate=dropout)
            losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"), 0.1)
            return losses["summed"] / losses["n_valid_examples"], new
        slopes, new = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer_state[1](slopes, state, params)
        return state, optax.apply_updates(params, updates), new
    whole, split = shardings()
    jitted = jax.jit(train_step, in_shardings=(whole, whole, whole, split, whole, whole))
    state, params, new = jitted(
        optimizer_state[0], current_param_container, model_state, batch, rng, 0.1)
    return (state, optimizer_state[1]), params, new
"""
    for framework in FRAMEWORKS:
        plugin = plugin_kit.write(lab.path, framework, stateful * (framework == "jax"))
        flags = {"workload": samples.workload(lab.path, family), "max_global_steps": 2}
        assert lab.run(framework, submission_path=plugin, **flags) == 0
        first, last = trials.losses(lab.trial(framework)).values()
        assert first != last and math.isfinite(last)
        assert trials.result(lab.trial(framework))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.slow
@pytest.mark.parametrize("family", samples.TINY)
def test_the_baselines_train_it(lab, family):
    for name in ("nadamw", "muon", "schedule_free_adamw"):
        flags = {"workload": samples.workload(lab.path, family), "max_global_steps": 30}
        assert lab.run("pytorch", submission_path=name, experiment_name=name, **flags) == 0
        losses = [float(row["train/loss"]) for row in trials.rows(lab.trial("pytorch", name))]
        assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["mnist_vit", "mni_unet", "cmudict_transformer"])
def test_recomputing_changes_no_gradient(name, framework):
    """PyTorch must apply the mode again. In JAX, other fusions would flip bf16's roundings."""
    found, mode = [], "bf16" if framework == "pytorch" else "fp32"
    for remat in (False, True):
        workload = built_ins.build(name, framework, precision=mode, remat=remat)
        model = workload.with_weights(built_ins.reference_weights(workload, 0))
        found.append(
            built_ins.train_pass(workload, model, workload.to_device(workload.sample(2)))[1]
        )
    trees.apply(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *found)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'base = "wmt"\n[model]\nheads = 7',
            r"`model.width` \(1024\) must be a multiple of `model.heads`",
        ),
        ('base = "ogbg"\n[model]\nhidden_widths = 8', "must be a list of 1 to 16 whole numbers"),
        ('base = "imagenet_vit"\n[model]\nlayers = 1001', "from 1 to 1,000"),
        ('base = "fastmri"\n[model]\ndropout_rate = 1', "from 0 up to 1"),
        ('base = "fastmri"\n[model]\nchanels = 8', "Did you mean 'model.channels'"),
        ('base = "mnist_vit"\n[model]\nclasses = 3', "needs `model.classes` to be 10"),
        ('base = "wmt"\n[data]\ndir = "nowhere"', "nowhere, which is not a folder"),
        ('base = "wmt"\n[data]\ndir = "."', "needs train.csv and validation.csv"),
        ('base = "wmt"\n[data]\ndir = "gs://bucket"', "from a disk"),
        ('base = "fastmri"', "knee_singlecoil_train.*fastmri.med.nyu.edu"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        samples.opened(samples.write(tmp_path / "mine.toml", text), tmp_path)


def test_own_data_brings_its_own_sizes_and_no_target(tmp_path):
    file = samples.workload(
        tmp_path, "dlrm", num_validation_examples=None, num_eval_train_examples=99
    )
    opened = samples.opened(file)
    workload = registry.build(opened.task, "pytorch", built_ins.Execution(), opened.data)
    assert (workload.num_train_examples, workload.num_validation_examples) == (64, 16)
    assert workload.num_eval_train_examples == 64
    assert workload.validation_target_value is workload.test_target_value is None
    with pytest.raises(UsageError, match="`num_validation_examples` is 17, and the data has 16"):
        samples.opened(samples.workload(tmp_path, "dlrm", num_validation_examples=17))


def test_a_language_model_may_still_be_named_as_another_family_is(lab):
    assert (
        lab.run("pytorch", workload=lab.workload("ogbg"), batch_size=None, max_global_steps=1) == 0
    )
    result = trials.result(lab.trial("pytorch", workload="ogbg"))
    assert result["provenance"]["execution"]["batch_size"] == 8
    assert result["non_standard"] == ["ogbg is a custom workload"]
