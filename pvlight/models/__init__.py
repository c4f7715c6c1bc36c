"""The networks, their loss, and the devices that they run on."""
