"""Models, single files, stored weight forms and LoRAs."""
