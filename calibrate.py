"""Hydra entry point of `pvlight calibrate`: python calibrate.py data.root=DATA checkpoint=FILE out=OUT"""

from pvlight.cli.launch import launch

if __name__ == "__main__":
    launch("calibrate")
