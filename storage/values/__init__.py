"""Values: their files, and a mapped base with the rows changed since.

A value's bytes are row-major and little-endian. A string is a uint32 length and then its payload.
Its digest is the BLAKE3, in hex, of those bytes followed by its spec, such as `float32[2, 3]`. So
equal values share one file, across variables and models, once clean-up has run. Other files and
deltas are hashed as they are.

A value file starts with a little-endian CRC-32C for each 4,096 bytes of its data, each XORed with
the digest's first eight hex digits. Zeros pad these to a power of two, at least 4,096: HDF5's user
block. A block is verified when it is first read. Its mapped bytes are verified again whenever they
go into a new value: against these sums, or against quicker ones that the process has made of them.
All other bytes, and files of format 1, which have no such sums, are checked against their digest
when they are loaded.

The rest is HDF5 with one contiguous dataset, `value`, which starts on a multiple of 4,096 bytes and
ends the file. The attributes `dtype` and `shape` describe the tensor. Dtypes that NumPy lacks, such
as bfloat16, are stored as unsigned integers of their size, and strings as one run of bytes.
`h5py.File(path)["value"][...]` reads one.

A value of numbers that has over 64 MiB is stored as *segments* of 32 MiB, of which the last takes
the remainder too. Past 32 GiB their size doubles until there are at most 1,024. Each is a value
file of its own, with the flat elements as its shape and its data on a multiple of 64 KiB. They are
written one at a time, and mapped side by side. A new base shares the segments in which nothing has
changed.

A delta holds results and not operations: changed rows, or changed elements if that is smaller. The
value takes the shape of the delta's row, so a delta can also add rows or drop the last ones.
Its parts come in this order:

- `count` (uint64): How many runs follow.
- `unit` (uint64): Elements in a run: a row's length, or 1.
- `width` (uint64): Bytes in an index: 4 or 8.
- indices (`count` unsigned integers): Ascending; in units from the start of the flattened tensor.
- values (`count` times `unit` elements): What those runs now hold.

A merged delta of whole rows that has over 64 KiB is stored as a value of `uint8`. So it has a sum
for each block, and a past revision is read through a stack of mapped deltas, with nothing replayed.

A value of format 1 is verified whole at its first read. A large value of format 1 or 2 stays one
file until it gets a new base.

In the block cache, `varhouse:DIGEST:UNIT:PAGE` holds 60 KiB of a value file's data, for one to two
weeks. That is a row of units of 256 to 4,096 bytes, each followed by a 64-bit checksum of its
bytes, its place and the digest.
"""
