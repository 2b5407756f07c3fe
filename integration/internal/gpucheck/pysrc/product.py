# Multiplies two matrices on the first GPU, and compares with the CPU's product.
import torch

# Small integers keep both products exact, whatever the order of the additions.
a, b = (torch.randint(-8, 8, (512, 512)).float() for _ in range(2))
product = (a.cuda() @ b.cuda()).cpu()
print("PyTorch", torch.__version__, "on", torch.cuda.get_device_name())
with open("/proc/self/maps") as maps:
    for library in {line.split()[-1] for line in maps if "/libcuda.so" in line}:
        print("loaded", library)
if not torch.equal(product, a @ b):
    raise SystemExit("the product is wrong")
print("the product is right")
