"""The operating system, its GPUs, files and logs. No other package asks which system it is on."""
