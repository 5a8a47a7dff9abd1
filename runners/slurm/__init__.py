"""Runs each trial as a job of a Slurm cluster, through submitit."""
