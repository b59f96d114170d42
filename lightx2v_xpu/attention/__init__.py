"""Checks, masks, paging, approximation and the choice of back end, written once for all devices."""
