"""What one `timetrial run` was asked to do. `run_flags` describes each field."""

import dataclasses

from timetrial.workloads.execution import Execution


@dataclasses.dataclass(frozen=True)
class Options:
    submission_path: str
    workload: str
    framework: str
    #: Not a flag: the workload is one of a group's, whose others go on if it fails.
    in_group: bool = False
    data_dir: str = "~/data"
    imagenet_v2_data_dir: str | None = None
    librispeech_tokenizer_vocab_path: str | None = None
    experiment_dir: str = "experiments"
    experiment_name: str | None = None
    append_timestamp: bool = False
    overwrite: bool = False
    resume_last_run: bool = False

    tuning_ruleset: str = "external"
    tuning_search_space: str | None = None
    hparams: str | None = None
    grid: str | None = None
    num_tuning_trials: int | None = None
    hparam_start_index: int | None = None
    hparam_end_index: int | None = None
    num_studies: int | None = None
    rng_seed: int | None = None
    same_seed: bool = False
    parallel_trials: int = 1

    precision: str | None = None
    #: Not a flag: `--precision=nudged` is fp32 with this.
    nudged: bool = False
    eval_precision: str | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    attention: str = "fused"
    torch_compile: bool | None = None
    reuse_compile_cache: bool = False
    remat: bool = False
    sharding: str = "data"
    deterministic: bool = False
    set_pytorch_max_split_size: bool = False
    allow_cpu: bool = False

    distributed: bool = False
    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None

    budget_steps: int | None = None
    budget_tokens: int | None = None
    step_hint: int | None = None
    max_global_steps: int | None = None
    eval_every_steps: int | None = None
    eval_period_time_sec: float | None = None
    skip_evals: bool = False
    grace_sec: float | None = None

    save_checkpoints: bool = True
    save_intermediate_checkpoints: bool = True
    use_wandb: bool = False
    profile: bool = False
    capture_jax_trace: bool = False

    @property
    def execution(self) -> Execution:
        names = (field.name for field in dataclasses.fields(Execution) if field.name != "plain")
        return Execution(**{name: getattr(self, name) for name in names})

    @property
    def data_paths(self) -> dict[str, str]:
        """The flags beside --data_dir that say where data is, if they are given."""
        names = ("imagenet_v2_data_dir", "librispeech_tokenizer_vocab_path")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @property
    def traces(self) -> bool:
        return self.profile or (self.capture_jax_trace and self.framework == "jax")

    @property
    def joins_jax_cluster(self) -> bool:
        return self.distributed or self.coordinator_address is not None
