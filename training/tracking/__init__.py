"""What dashboards are told during training."""
