"""Training the PV network: its config, its crops, its LightningModule and its Trainer."""
