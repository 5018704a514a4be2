/* The Python objects that are written in C: the bases of Cache, Pin and Reservation.
 *
 * They are here for two reasons. A small call through Python and cffi spends most of its time
 * outside the pool. And Python runs signal handlers only between bytecodes, so a function in C can
 * take something from the pool and give it an owner with no KeyboardInterrupt in between.
 *
 * The GIL is the only lock. Everything that is neither hot nor needs to be atomic is in the Python
 * subclasses, and so are the documentation and the error messages. */
#ifndef SHMC_PYTHON_OBJECTS_H
#define SHMC_PYTHON_OBJECTS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>
#include <structmember.h>

#include "api/chunks.h"

/* Python's tables hold every kind of method as a PyCFunction. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* In the headers of some later Pythons, Py_RETURN_NONE omits the reference that 3.10 needs. */
static inline PyObject *none(void) { return Py_NewRef(Py_None); }

/* What this module needs from the Python side. See configure() in _pool/extension.pyi. */
typedef struct {
    PyObject *pin_type, *array_type, *put_results, *held_form, *label_of, *error_for;
    PyObject *dtype_name, *shape_name, *release_name; /* interned names of attributes */
} python_side;

extern python_side python;

/* A client of the pool, with the references that keep it valid. */
typedef struct {
    shmc_client *client; /* NULL once `handle` has been dropped */
    char *base;          /* the address of the mapping */
    PyObject *handle;    /* the client detaches when the last reference to this goes */
    PyObject *memory;    /* a read-only view of the whole mapping, which keeps it mapped */
} attachment;

/* Reads the tuple from attachment_of() in _pool/chunk.py. The references are borrowed. */
int attachment_parse(PyObject *tuple, attachment *parsed);

static inline attachment attachment_copy(const attachment *source) {
    Py_XINCREF(source->handle);
    Py_XINCREF(source->memory);
    return *source;
}

static inline void attachment_drop_client(attachment *a) {
    a->client = NULL;
    Py_CLEAR(a->handle);
}

static inline void attachment_drop(attachment *a) {
    attachment_drop_client(a);
    Py_CLEAR(a->memory);
}

/* The arguments that make a Pin or a Reservation from a hold. The references are borrowed. */
typedef struct {
    attachment owner;
    shmc_hold *hold;
    PyObject *storage; /* keeps the memory of `hold` */
} adopted_hold;

bool adopted_hold_parse(PyObject *arguments, adopted_hold *parsed);

/* Raises the exception for one of the pool's codes, and returns NULL. */
PyObject *raise_status(int status);
/* The last step of every tp_dealloc. */
void object_free(PyObject *self);

/* pin.c */
extern PyType_Spec pin_spec;
/* Returns a new pin of a chunk, or NULL with either an exception or a `*status` other than OK. */
PyObject *pin_take(const attachment *owner, const char *key, size_t length, uint32_t timeout_ms,
                   int *status);
/* From now on the pin lasts until it is released or times out, even if it is dropped. */
void pin_hand_over(PyObject *pin);

/* reservation.c */
extern PyType_Spec reservation_spec, reserved_bytes_spec;
extern PyTypeObject *reserved_bytes_type;

/* client.c */
extern PyType_Spec client_spec;
PyObject *make_shortcut(PyObject *module, PyObject *arguments);

/* arguments.c */
typedef struct {
    const char *bytes;
    size_t length;
    PyObject *owner; /* of `bytes` */
} key_argument;

/* Returns false with an exception. Otherwise the caller must drop `key->owner`. */
bool key_parse(PyObject *object, key_argument *key);
PyObject *pack_short_keys(PyObject *module, PyObject *keys);

#endif
