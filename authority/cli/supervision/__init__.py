"""Starting, signalling and ending the processes of `leasebook run`."""
