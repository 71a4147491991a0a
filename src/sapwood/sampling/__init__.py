from sapwood.sampling.sample import sample

__all__ = ["sample"]
