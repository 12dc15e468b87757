"""The worker's side of `optlab plan`: a cell's tensors as shapes, without their memory."""
