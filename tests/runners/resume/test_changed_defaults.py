"""A resumed trial goes on as it began, whatever a later release does by default."""

import dataclasses
import json

import family_samples
import trials

from timetrial.datasets import examples
from timetrial.datasets.images import randaugment
from timetrial.workloads import registry


def test_a_trial_goes_on_compiled_or_not_as_it_began(lab, monkeypatch):
    def compiled_by_default(task, framework, execution, *rest, build=registry.build):
        if execution.torch_compile is None:
            execution = dataclasses.replace(execution, torch_compile=True)
        return build(task, framework, execution, *rest)

    assert lab.run("pytorch", max_global_steps=2) == 0
    monkeypatch.setattr(registry, "build", compiled_by_default)
    assert lab.run("pytorch", max_global_steps=4, resume_last_run=True) == 0
    result = trials.result(lab.trial("pytorch"))
    assert (result["steps"], result["provenance"]["execution"]["compile"]) == (4, False)


def test_a_trial_whose_record_has_no_revision_keeps_its_augmentation(lab, monkeypatch):
    def revisions_until(step):
        seen = set()
        with monkeypatch.context() as patch:
            patch.setattr(randaugment, "apply", lambda image, _, n: seen.add(n) or image)
            flags = {"workload": workload, "max_global_steps": step, "resume_last_run": True}
            assert lab.run("pytorch", **flags) == 0
        return seen

    workload = family_samples.workload(lab.path, "vit")
    assert revisions_until(1) == {examples.REVISION}
    file = lab.trial("pytorch") / "meta_data_0.json"
    meta_data = json.loads(file.read_text())
    data = meta_data["provenance"]["data"]
    data["fingerprint"] = data.pop("sampled_fingerprint")
    del data["revision"]
    file.write_text(json.dumps(meta_data))
    assert revisions_until(2) == revisions_until(3) == {1}
