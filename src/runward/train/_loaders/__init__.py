"""What `prepare_data_loader` is made of. These modules import torch, so only workers load them."""
