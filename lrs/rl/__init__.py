"""Process rewards and their data sets for TRL's `GRPOTrainer`. Nothing here imports TRL."""
