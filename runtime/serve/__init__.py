"""Replays requests with deadlines under each policy, on real devices or the simulator."""
