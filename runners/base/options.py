"""What one `timetrial run` was asked to do. Each field with a help text is a flag."""

import dataclasses
from typing import Any

from timetrial.workloads.execution import Execution


def _flag(help_text: str, default: object = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": help_text})


@dataclasses.dataclass(frozen=True)
class Options:
    submission_path: str = _flag("The plug-in: a .py file, or a baseline's name such as adamw.", "")
    workload: str = _flag("A built-in workload such as sotu_lm, or a .py or .toml file.", "")
    framework: str = _flag("pytorch or jax.", "")
    data_dir: str = _flag("The data's folder, or the one above it. Text may be at a URL.", "~/data")
    imagenet_v2_data_dir: str | None = _flag("ImageNet's test split, if it isn't in --data_dir.")
    librispeech_tokenizer_vocab_path: str | None = _flag("spm_model.vocab, if not in --data_dir.")

    experiment_dir: str = _flag("The folder or URL that holds all experiments.", "experiments")
    experiment_name: str | None = _flag("The experiment's folder. Default: <plug-in>_<precision>.")
    append_timestamp: bool = _flag("Add the date and time to the experiment's name.", False)
    overwrite: bool = _flag("Replace the experiment's earlier trials on this workload.", False)
    resume_last_run: bool = _flag("Skip finished trials, and continue unfinished ones.", False)
    save_checkpoints: bool = _flag("Save at each eval, at the end, and on SIGTERM or Ctrl-C.", True)
    save_intermediate_checkpoints: bool = _flag("Keep every checkpoint, not only the newest.", True)
    use_wandb: bool = _flag("Log to Weights & Biases.", False)
    diagnostics: bool = _flag("Measure each layer at a few steps, off the clock.", True)
    profile: bool = _flag("Write a Perfetto trace of steps 2 to 6. Non-standard.", False)
    capture_jax_trace: bool = _flag("The same as --profile, but ignored in PyTorch.", False)

    tuning_ruleset: str = _flag(
        "external: you give the hyperparameters. self: the plug-in uses its own, in one trial with "
        "1.5 times the time budget. Default: external if hyperparameters are given, else self.",
        "external",
    )
    tuning_search_space: str | None = _flag("A JSON file of points or ranges, or a baseline.")
    hparams: str | None = _flag("Fixed hyperparameters, as in learning_rate=0.01,weight_decay=0.1.")
    grid: str | None = _flag("Try each combination: learning_rate=[0.003,0.01],beta2=[0.9,0.99].")
    num_tuning_trials: int | None = _flag("Trials in each study. Default: 1, or the whole grid.")
    hparam_start_index: int | None = _flag("Run only trials from this index on. The first is 0.")
    hparam_end_index: int | None = _flag("Run only the trials before this index.")
    num_studies: int | None = _flag("Repeat everything this many times, each with new seeds.")
    rng_seed: int | None = _flag("The seed. Default: a random one, which is printed and recorded.")
    same_seed: bool = _flag("Give a study's trials the same initial weights and batches.", False)
    parallel_trials: int = _flag("Trials that run at once. Their times are then non-standard.", 1)

    budget_steps: int | None = _flag("Train for exactly this many steps, ignoring time and target.")
    budget_tokens: int | None = _flag("Like --budget_steps, in tokens, or examples if not text.")
    step_hint: int | None = _flag("The schedule's steps. Default: the budget's or the workload's.")
    max_global_steps: int | None = _flag("Stop after this many steps. The schedule stays as it is.")
    eval_every_steps: int | None = _flag("Steps between evals, in place of seconds. Non-standard.")
    eval_period_time_sec: float | None = _flag("Seconds of training between evals. Non-standard.")
    skip_evals: bool = _flag("Never evaluate. Non-standard.", False)
    grace_sec: float | None = _flag(
        "Seconds that a step may still take once the budget is spent or a signal has come, before "
        "the trial is ended by force. Default: 30 or more."
    )

    precision: str | None = _flag(
        "fp32, tf32, bf16, fp16, fp8, mxfp8 or nvfp4. Default: the workload's reference mode."
    )
    eval_precision: str | None = _flag("The evals' precision, if not the reference. Non-standard.")
    state_precision: str | None = _flag("The optimizer's state: fp32 (default), bf16 or 8bit.")
    weight_precision: str | None = _flag(
        "The weights: fp32 (default), bf16 (rounded to the nearest), bf16_stochastic or bf16_kahan."
    )
    batch_size: int | None = _flag("The global batch size. Default: the plug-in's or workload's.")
    micro_batch_size: int | None = _flag("Accumulate gradients, this many examples per device.")
    attention: str = _flag("fused, or reference, which allows second derivatives.", "fused")
    torch_compile: bool | None = _flag(
        "Compile the PyTorch model. Default: on with a GPU, fused attention and a budget of at "
        "least 900 s."
    )
    reuse_compile_cache: bool = _flag("Use code that earlier runs compiled. Non-standard.", False)
    remat: bool = _flag("Recompute each block in the backward pass, to save memory.", False)
    deterministic: bool = _flag("On a GPU, use only kernels that repeat bit for bit.", False)
    set_pytorch_max_split_size: bool = _flag("Set CUDA's max_split_size_mb to 256.", False)
    allow_cpu: bool = _flag("Train on the CPU if the GPU can't be used. Non-standard.", False)

    sharding: str = _flag("data replicates the parameters, and fsdp splits them.", "data")
    distributed: bool = _flag("JAX: join the other hosts of a TPU slice or a Slurm job.", False)
    coordinator_address: str | None = _flag("JAX: HOST:PORT of process 0, to join hosts by hand.")
    num_processes: int | None = _flag("JAX: the number of processes, with --coordinator_address.")
    process_id: int | None = _flag("JAX: this process's index, with --coordinator_address.")

    executor: str = _flag("local, or slurm, which queues each trial as a job.", "local")
    slurm_partition: str | None = _flag("The partition. Default: the cluster's.")
    slurm_account: str | None = _flag("The account to charge. Default: your own.")
    slurm_time: str | None = _flag("A job's time limit: minutes, or [D-]H:MM:SS. Default: 1:00:00.")
    slurm_nodes: int | None = _flag("The nodes of each trial. Default: 1.")
    slurm_gpus: int | None = _flag("The GPUs on each of its nodes. Default: none.")
    slurm_cpus: int | None = _flag("The cores on each of its nodes. Default: 4 for each GPU, or 1.")
    slurm_ranks: int | None = _flag("PyTorch's processes on a node. Default: one for each GPU.")
    slurm_exclusive: bool | None = _flag("Take whole nodes. Seconds on a shared node are marked.")
    slurm_max_jobs: int | None = _flag("The most jobs that run at once. Default: no limit.")
    slurm_setup: str | None = _flag("Shell lines that each job runs first, such as module load.")
    slurm_image: str | None = _flag("An Apptainer image, with this timetrial, to train in.")
    slurm_options: str | None = _flag("Other options of sbatch, as in '--qos=high --mem=64G'.")
    slurm_log_dir: str | None = _flag(
        "For the jobs' logs. Default: .timetrial in --experiment_dir."
    )

    #: The workload is one of a group's, whose others go on if it fails.
    in_group: bool = False
    #: `--precision=nudged` is fp32 with this.
    nudged: bool = False

    @property
    def execution(self) -> Execution:
        names = (field.name for field in dataclasses.fields(Execution) if field.name != "plain")
        given = {name: getattr(self, name) for name in names}
        return Execution(**{name: value for name, value in given.items() if value is not None})

    @property
    def data_paths(self) -> dict[str, str]:
        """The flags beside --data_dir that say where data is, if they are given."""
        names = ("imagenet_v2_data_dir", "librispeech_tokenizer_vocab_path")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @property
    def slurm(self) -> dict[str, Any]:
        """The flags that start with `slurm_`, if they are given."""
        return {k: v for k, v in vars(self).items() if k.startswith("slurm_") and v is not None}

    @property
    def traces(self) -> bool:
        return self.profile or (self.capture_jax_trace and self.framework == "jax")

    @property
    def joins_jax_cluster(self) -> bool:
        return self.distributed or self.coordinator_address is not None
