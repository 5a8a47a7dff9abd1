import dataclasses

import models
import plugin_kit
import pytest
import trials
from trials import FRAMEWORKS

from timetrial.runners.base.ranks import Ranks
from timetrial.runners.trials.evaluation import Evaluator

SHAPE = dataclasses.replace(models.SMALL, vocab_size=256, layers=1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_window_counts_once_whatever_the_batch_size_and_training_mode(framework, sotu_data):
    plain = models.build("pytorch", SHAPE)
    data = plain.task.open(str(sotu_data / "sotu"))
    batch = plain.to_device(data.validation.read_fixed(range(13)))
    model = plain.with_weights(models.reference_weights(SHAPE, 0))[0]
    expected = float(models.forward_and_backward(plain, model, batch)[0])

    workload = models.build(framework, SHAPE, precision="bf16")
    workload.num_validation_examples, workload.num_eval_train_examples = 13, 1
    params = workload.with_weights(models.reference_weights(SHAPE, 0))[0]
    for workload.eval_batch_size in (1, 5, 32):
        row = Evaluator(workload, data, Ranks())((params, None), lambda: None)
        assert row["validation/loss"] == pytest.approx(expected, abs=2e-6)
        assert row["validation/num_examples"] == 13
    assert workload.matmul_precision_is_set()


def test_an_error_in_an_eval_fails_the_trial(lab):
    breaking = """
        def on_step(workload, global_step):
            workload.eval_outputs = lambda *unused: 1 / 0
    """
    with pytest.raises(ZeroDivisionError):
        lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", breaking))
    result = trials.result(lab.trial("pytorch"))
    assert (result["status"], result["error"]) == ("failed", "ZeroDivisionError: division by zero")
