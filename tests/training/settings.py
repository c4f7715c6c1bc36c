"""Overrides for the cheapest run: a network of a few layers, and a logger that is sent no charts."""

NETWORK = ["model=unet_resnet18", "model.encoder=tu-test_resnet", "model.decoder_channels=[4,4,4]"]
QUICK = [*NETWORK, "model.pretrained=false", "data.batch_size=2", "tta=none", "logger=csv"]
QUICK += ["device=cpu", "precision=32"]
