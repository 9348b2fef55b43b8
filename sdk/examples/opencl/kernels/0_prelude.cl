// What all kernels share. The files are joined in the order of their names.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

// The two parameters of a buffer, and its elements.
#define BUFFER(name) global uchar* name##_memory, ulong name##_offset
#define AS(T, name) ((global T*)(name##_memory + name##_offset))

// Declares the number i of this work item. The last group may have some to spare.
#define ITEM(i)                    \
  const long i = get_global_id(0); \
  if (i >= items) return

typedef struct {
  long index;
  int is_set;
} Complaint;

static bool is_in_range(long index, long limit, global Complaint* complaint) {
  if (index >= 0 && index < limit) return true;
  if (atomic_xchg(&complaint->is_set, 1) == 0) complaint->index = index;
  return false;
}
