"""The calibration callback, for any LightningModule."""
