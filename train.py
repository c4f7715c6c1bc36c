"""Hydra entry point of `pvlight train`: python train.py data.root=DATA out=OUT"""

from pvlight.cli.launch import launch

if __name__ == "__main__":
    launch("train")
