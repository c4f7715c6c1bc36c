"""The LightningModule and the calibration callback."""
