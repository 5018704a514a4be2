/* The buffer protocol, for a module that is built against the limited API of Python 3.10.
 *
 * The protocol joined the limited API in 3.11, with the layout that it already had in 3.10. So the
 * layout is declared here, and an object's buffer functions are reached through its type's slots.
 * The module then needs no symbol outside the stable ABI of 3.10. */
#ifndef SHMC_PYTHON_BUFFER_H
#define SHMC_PYTHON_BUFFER_H

#include "python/objects.h"

/* Py_buffer */
typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    Py_ssize_t *shape, *strides, *suboffsets;
    void *internal;
} buffer;

enum { SLOT_GET_BUFFER = 1, SLOT_RELEASE_BUFFER = 2 };
enum { BUFFER_WRITABLE = 0x1, BUFFER_FORMAT = 0x4, BUFFER_SHAPE = 0x8, BUFFER_STRIDES = 0x10 };

/* A value that can be copied as it lies in memory. */
typedef struct {
    buffer view;
    PyObject *label_owner;
    const char *label;
} plain_value;

/* Returns false, with no exception, for a value that is not plain. It returns false with an
 * exception for an array that cannot be stored. */
bool value_open(PyObject *object, bool writable, plain_value *value);
void value_close(plain_value *value);

#endif
