"""What the strategies for Lightning and for Fabric share."""
