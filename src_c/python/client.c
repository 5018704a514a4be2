/* The base of shmcache.Cache, and the shortcuts for its hottest methods.
 *
 * A shortcut replaces a method that is written in Python. It serves the usual call itself, and
 * passes every other call, and every call that fails for its arguments, to that method. */
#include "python/buffer.h"

typedef struct {
    PyObject ob_base;
    attachment owner;
} Client;

enum { PIN, GET_INTO, PUT, SHORTCUTS };

static PyObject *general_methods[SHORTCUTS];

static PyObject *call_general(int method, Client *self, PyObject *const *arguments,
                              Py_ssize_t count, PyObject *names) {
    if (PyErr_Occurred())
        return NULL;
    PyObject *positional = PyTuple_New(count + 1), *options = names ? PyDict_New() : NULL;
    bool built = positional && (options || !names);
    for (Py_ssize_t i = 0; built && i <= count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(i ? arguments[i - 1] : (PyObject *)self));
    for (Py_ssize_t i = 0; built && names && i < PyTuple_Size(names); i++)
        built = PyDict_SetItem(options, PyTuple_GetItem(names, i), arguments[count + i]) == 0;
    PyObject *result = built ? PyObject_Call(general_methods[method], positional, options) : NULL;
    Py_XDECREF(positional);
    Py_XDECREF(options);
    return result;
}

static int contains(Client *self, PyObject *object) {
    key_argument key;
    if (!key_parse(object, &key))
        return -1;
    int found = shmc_contains(self->owner.client, key.bytes, key.length);
    Py_DECREF(key.owner);
    if (found >= 0)
        return found;
    raise_status(found);
    return -1;
}

static PyObject *take_pin(Client *self, PyObject *object, uint32_t timeout_ms) {
    key_argument key;
    if (!key_parse(object, &key))
        return NULL;
    int status;
    PyObject *pin = pin_take(&self->owner, key.bytes, key.length, timeout_ms, &status);
    Py_DECREF(key.owner);
    if (status == SHMC_MISS)
        PyErr_SetObject(PyExc_KeyError, object);
    else if (status != SHMC_OK)
        raise_status(status);
    return pin;
}

static PyObject *pin_method(Client *self, PyObject *arguments) {
    PyObject *key;
    unsigned timeout_ms = 0;
    return PyArg_ParseTuple(arguments, "O|I", &key, &timeout_ms) ? take_pin(self, key, timeout_ms)
                                                                 : NULL;
}

static PyObject *pin(Client *self, PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
    PyObject *taken = count == 1 && !names ? take_pin(self, arguments[0], 0)
                                           : call_general(PIN, self, arguments, count, names);
    if (taken && (PyObject *)Py_TYPE(taken) == python.pin_type)
        pin_hand_over(taken);
    return taken;
}

static PyObject *get_into(Client *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *names) {
    plain_value out;
    key_argument key;
    int status = SHMC_BAD_KEY;
    if (count != 2 || names || !value_open(arguments[1], true, &out))
        return call_general(GET_INTO, self, arguments, count, names);
    if (key_parse(arguments[0], &key)) {
        attachment kept = attachment_copy(&self->owner); /* another thread may close the cache */
        PyThreadState *thread = PyEval_SaveThread();
        status = shmc_get(kept.client, key.bytes, key.length, out.view.buf, (size_t)out.view.len, 0,
                          out.label);
        PyEval_RestoreThread(thread);
        attachment_drop(&kept);
        Py_DECREF(key.owner);
    }
    value_close(&out);
    return status < 0 ? call_general(GET_INTO, self, arguments, count, names)
                      : PyBool_FromLong(status == SHMC_OK);
}

static bool is_only_parent(PyObject *names) {
    return PyTuple_Size(names) == 1 &&
           PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), "parent") == 0;
}

static PyObject *put(Client *self, PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
    plain_value value;
    key_argument key = {0}, parent = {0};
    int status = SHMC_BAD_KEY;
    if (count != 2 || (names && !is_only_parent(names)) || !value_open(arguments[1], false, &value))
        return call_general(PUT, self, arguments, count, names);
    if (value.view.len <= SHMC_MAX_CHUNK && key_parse(arguments[0], &key) &&
        (!names || arguments[2] == Py_None || key_parse(arguments[2], &parent))) {
        attachment kept = attachment_copy(&self->owner); /* another thread may close the cache */
        PyThreadState *thread = PyEval_SaveThread();
        status = shmc_put(kept.client, key.bytes, key.length, parent.bytes, parent.length,
                          value.view.buf, (size_t)value.view.len, 0, value.label);
        PyEval_RestoreThread(thread);
        attachment_drop(&kept);
    }
    Py_XDECREF(key.owner);
    Py_XDECREF(parent.owner);
    value_close(&value);
    return status < 0 ? call_general(PUT, self, arguments, count, names)
                      : Py_XNewRef(PyTuple_GetItem(python.put_results, status));
}

static PyMethodDef shortcuts[SHORTCUTS] = {
    [PIN] = {"pin", METHOD(pin), METH_FASTCALL | METH_KEYWORDS, NULL},
    [GET_INTO] = {"get_into", METHOD(get_into), METH_FASTCALL | METH_KEYWORDS, NULL},
    [PUT] = {"put", METHOD(put), METH_FASTCALL | METH_KEYWORDS, NULL},
};

PyObject *make_shortcut(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *general, *docstring;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O!sOU", &PyType_Type, &type, &name, &general, &docstring))
        return NULL;
    for (int i = 0; i < SHORTCUTS; i++) {
        if (strcmp(name, shortcuts[i].ml_name) != 0)
            continue;
        /* Both references are kept for the life of the process. */
        general_methods[i] = Py_NewRef(general);
        shortcuts[i].ml_doc = PyUnicode_AsUTF8AndSize(Py_NewRef(docstring), NULL);
        return PyDescr_NewMethod((PyTypeObject *)type, &shortcuts[i]);
    }
    return PyErr_Format(PyExc_ValueError, "there is no shortcut for %s", name);
}

/* Calls under way hold their own references, so nothing is freed beneath them. */
static PyObject *set_attachment(Client *self, PyObject *tuple) {
    attachment parsed, before = self->owner;
    if (!attachment_parse(tuple, &parsed))
        return NULL;
    self->owner = attachment_copy(&parsed);
    attachment_drop(&before);
    return none();
}

static void dealloc(Client *self) {
    attachment_drop(&self->owner);
    object_free((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"_pin", METHOD(pin_method), METH_VARARGS, NULL},
    {"_set_attachment", METHOD(set_attachment), METH_O, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_client", T_OBJECT_EX, offsetof(Client, owner.handle), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_sq_contains, contains},
    {0},
};

PyType_Spec client_spec = {"shmcache._pool.extension.ClientBase", sizeof(Client), 0,
                           Py_TPFLAGS_BASETYPE, slots};
