"""Devices, memory plans and offloading."""
