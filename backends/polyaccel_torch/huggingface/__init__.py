"""The models of transformers, diffusers and PEFT, whose files name their tensors in their own way.

Those libraries are asked for their rules. Each is imported only for a model of its own.
"""
