"""From a call on DTensors to a plan, and running that plan."""
