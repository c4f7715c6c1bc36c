"""Calibrated segmentation for PyTorch Lightning, and rooftop PV maps made with it.

The names in ``__init__.pyi`` are the whole public interface. Each is imported on first use, so that the
callback loads no GDAL, and mapping a mask loads no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
