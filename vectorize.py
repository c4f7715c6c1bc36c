"""Hydra entry point of `pvlight vectorize`: python vectorize.py image=IMAGE out=OUT"""

from pvlight.cli.launch import launch

if __name__ == "__main__":
    launch("vectorize")
