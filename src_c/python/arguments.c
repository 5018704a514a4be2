/* Keys and values, from Python's objects to the pool's arguments. */
#include "python/buffer.h"

enum { KEYS_AHEAD = 16, MAX_DIMENSIONS = (SHMC_LABEL - SHMC_LABEL_DTYPE) / sizeof(uint32_t) };

/* Returns the bytes of a key that the pool holds as it is, or NULL with no exception. */
static const char *short_key(PyObject *object, Py_ssize_t *length) {
    char *bytes = NULL;
    if (PyBytes_CheckExact(object))
        PyBytes_AsStringAndSize(object, &bytes, length);
    else if (PyUnicode_CheckExact(object) &&
             !(bytes = (char *)PyUnicode_AsUTF8AndSize(object, length)))
        PyErr_Clear();
    return bytes && *length > 0 && *length <= SHMC_KEY ? bytes : NULL;
}

bool key_parse(PyObject *object, key_argument *key) {
    Py_ssize_t length, size;
    if ((key->bytes = short_key(object, &length))) {
        key->owner = Py_NewRef(object);
    } else {
        key->owner = PyObject_CallFunctionObjArgs(python.held_form, object, NULL);
        if (!key->owner || !PyArg_ParseTuple(key->owner, "y#n", &key->bytes, &size, &length)) {
            Py_CLEAR(key->owner);
            return false;
        }
    }
    key->length = (size_t)length;
    return true;
}

PyObject *pack_short_keys(PyObject *Py_UNUSED(module), PyObject *keys) {
    if (!PyList_CheckExact(keys))
        return none();
    Py_ssize_t count = PyList_Size(keys), length;
    PyObject *packed = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(shmc_key));
    if (!packed)
        return NULL;
    shmc_key *records = (shmc_key *)PyBytes_AsString(packed);
    /* Keys lie all over the heap, so each one is prefetched some steps before it is read. */
    PyObject *pending[KEYS_AHEAD];
    for (Py_ssize_t i = -KEYS_AHEAD; i < count; i++) {
        PyObject **slot = &pending[(size_t)(i + KEYS_AHEAD) % KEYS_AHEAD];
        PyObject *object = i < 0 ? NULL : *slot;
        if (i + KEYS_AHEAD < count) {
            *slot = PyList_GetItem(keys, i + KEYS_AHEAD);
            __builtin_prefetch(*slot);
            __builtin_prefetch((const char *)*slot + 63);
        }
        if (!object)
            continue;
        const char *bytes = short_key(object, &length);
        if (!bytes) {
            Py_DECREF(packed);
            return none();
        }
        records[i] = (shmc_key){.length = (uint8_t)length};
        if (length == SHMC_KEY) /* the usual case, which the compiler turns into two moves */
            memcpy(records[i].bytes, bytes, SHMC_KEY);
        else
            memcpy(records[i].bytes, bytes, (size_t)length);
    }
    return packed;
}

/* The label of the last array. A program tends to use one dtype and shape again and again. */
typedef struct {
    PyObject *dtype, *label;
    int ndim;
    Py_ssize_t shape[MAX_DIMENSIONS];
} label_memo;

static bool memo_matches(const label_memo *memo, PyObject *dtype, const buffer *view, int ndim) {
    bool same = memo->dtype == dtype && memo->ndim == ndim;
    for (int i = 0; same && i < ndim; i++)
        same = memo->shape[i] == view->shape[i];
    return same;
}

/* A read must match the chunk's dtype but not its shape, so a destination's label has none. */
static PyObject *array_label(PyObject *array, const buffer *view, bool writable) {
    static label_memo memos[2];
    label_memo *memo = &memos[writable];
    int ndim = writable ? 0 : view->ndim;
    PyObject *dtype = PyObject_GetAttr(array, python.dtype_name), *label = NULL;
    if (dtype && memo_matches(memo, dtype, view, ndim)) {
        label = Py_NewRef(memo->label);
    } else if (dtype) {
        PyObject *shape = writable ? PyTuple_New(0) : PyObject_GetAttr(array, python.shape_name);
        label = shape ? PyObject_CallFunctionObjArgs(python.label_of, dtype, shape, NULL) : NULL;
        Py_XDECREF(shape);
        if (label && ndim <= MAX_DIMENSIONS) {
            label_memo old = *memo;
            *memo = (label_memo){Py_NewRef(dtype), Py_NewRef(label), ndim, {0}};
            for (int i = 0; i < ndim; i++)
                memo->shape[i] = view->shape[i];
            Py_XDECREF(old.dtype);
            Py_XDECREF(old.label);
        }
    }
    Py_XDECREF(dtype);
    return label;
}

bool value_open(PyObject *object, bool writable, plain_value *value) {
    bool is_array = (PyObject *)Py_TYPE(object) == python.array_type;
    bool is_view = PyMemoryView_Check(object);
    if (!is_array && !is_view && !PyBytes_CheckExact(object) && !PyByteArray_CheckExact(object))
        return false;
    /* With no BUFFER_STRIDES, an object whose bytes are not in a row refuses. */
    int flags = BUFFER_SHAPE | (writable ? BUFFER_WRITABLE : 0) | (is_view ? BUFFER_FORMAT : 0);
    int (*get)(PyObject *, buffer *, int) = PyType_GetSlot(Py_TYPE(object), SLOT_GET_BUFFER);
    if (get(object, &value->view, flags) != 0) {
        PyErr_Clear();
        return false;
    }
    value->label_owner = is_array ? array_label(object, &value->view, writable) : NULL;
    value->label = value->label_owner ? PyBytes_AsString(value->label_owner) : NULL;
    if ((is_array && !value->label) || (is_view && strcmp(value->view.format, "O") == 0)) {
        value_close(value);
        return false;
    }
    return true;
}

void value_close(plain_value *value) {
    PyObject *object = value->view.obj;
    void (*release)(PyObject *, buffer *) = PyType_GetSlot(Py_TYPE(object), SLOT_RELEASE_BUFFER);
    if (release)
        release(object, &value->view);
    Py_DECREF(object);
    Py_XDECREF(value->label_owner);
}
