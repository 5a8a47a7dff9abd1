import dataclasses

import trials

from timetrial.workloads import registry


def test_a_trial_goes_on_compiled_or_not_as_it_began(lab, monkeypatch):
    def compiled_by_default(definition, framework, execution, *rest, build=registry.build):
        if execution.torch_compile is None:
            execution = dataclasses.replace(execution, torch_compile=True)
        return build(definition, framework, execution, *rest)

    assert lab.run("pytorch", max_global_steps=2) == 0
    monkeypatch.setattr(registry, "build", compiled_by_default)
    assert lab.run("pytorch", max_global_steps=4, resume_last_run=True) == 0
    result = trials.result(lab.trial("pytorch"))
    assert (result["steps"], result["provenance"]["execution"]["compile"]) == (4, False)
