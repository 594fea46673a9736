import os

# Before torch is imported: by default its threads wait by spinning, which starves whatever shares their cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
