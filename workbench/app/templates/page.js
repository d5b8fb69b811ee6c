// The browser's half of html_page.py.
window.workbench = (() => {
  const root = document.getElementById("page"), toast = document.getElementById("toast")
  let pendingMessages, send, sequenceNumber, historyIndex, uncommittedInput

  function disconnect() {
    pendingMessages = []  // actions that precede the connection
    send = (message) => pendingMessages.push(message)
    sequenceNumber = historyIndex = 0
    uncommittedInput = null
  }
  disconnect()

  // Patching in place keeps the focus, a drag and the plots. Nodes match by key, or else by position.
  const getKey = (node) => node.id || node.dataset?.action || ""

  function patchChildren(parent, template) {
    let cursor = parent.firstChild
    const removeUntil = (end) => {
      while (cursor !== end) parent.removeChild((cursor = cursor.nextSibling)?.previousSibling ?? parent.lastChild)
    }
    for (const node of [...template.childNodes]) {
      let match = cursor
      while (getKey(node) && match && getKey(match) !== getKey(node)) match = match.nextSibling
      if (match?.nodeName === node.nodeName && getKey(match) === getKey(node)) {
        removeUntil(match)
        patchNode(match, node)
        cursor = match.nextSibling
      } else {
        parent.insertBefore(node, cursor)
      }
    }
    removeUntil(null)
  }

  function patchNode(node, template) {
    if (node.id?.startsWith("slot-") || node.isEqualNode(template)) return
    if (node.nodeType !== Node.ELEMENT_NODE) return void (node.nodeValue = template.nodeValue)
    for (const name of node.getAttributeNames()) template.hasAttribute(name) || node.removeAttribute(name)
    for (const { name, value } of template.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value)
    }
    patchChildren(node, template)
  }

  function showServerValues() {
    for (const input of root.querySelectorAll("input:not([type=file])")) {
      if (input.type === "checkbox") input.checked = input.defaultChecked
      else if (input !== uncommittedInput && input.value !== input.defaultValue) input.value = input.defaultValue
    }
    for (const option of root.querySelectorAll("option[selected]")) option.selected ||= true
  }

  function showState(state) {
    patchChildren(root, Object.assign(document.createElement("template"), { innerHTML: state.html }).content)
    if (state.sequenceNumber === sequenceNumber) showServerValues()  // otherwise the user is ahead
    document.documentElement.dataset.theme = state.isDark ? "dark" : "light"
    document.documentElement.toggleAttribute("data-fitting", Boolean(root.querySelector("#progress progress")))
    if (state.query !== null && state.query !== location.search.slice(1)) {
      const url = location.pathname + (state.query && `?${state.query}`)
      history[state.historyIndex === historyIndex ? "replaceState" : "pushState"](null, "", url)
      historyIndex = state.historyIndex
    }
  }

  function receive({ state, download, cookie, acknowledgePaint }) {
    if (state) showState(state)
    if (cookie) document.cookie = cookie
    if (acknowledgePaint) requestAnimationFrame(() => send({ isPainted: true }))
    if (download) {
      const href = URL.createObjectURL(new Blob([download.content]))
      root.querySelector(".menu:popover-open")?.hidePopover()
      Object.assign(document.createElement("a"), { href, download: download.filename }).click()
      setTimeout(() => URL.revokeObjectURL(href), 60_000)
    }
  }

  const sendAction = (key, ...values) => send({ key, values, sequenceNumber: ++sequenceNumber })

  function showToast(role, ...content) {
    const message = Object.assign(document.createElement("p"), { role })
    message.append(...content)
    toast.replaceChildren(message)
  }

  function upload(input) {
    const [file] = input.files, request = new XMLHttpRequest(), limit = document.documentElement.dataset.maxUploadBytes
    input.value = ""  // so that the same file can be chosen again
    if (!file) return
    if (file.size > limit) {
      return showToast("alert", `${file.name} exceeds ${limit / 1e9} GB; open it by its path on the Data page.`)
    }
    request.upload.onprogress = ({ loaded, total }) =>
      showToast("status", `Uploading ${file.name}: ${Math.round((100 * loaded) / total)}%`)
    request.onloadend = () => {
      if (request.status !== 200) {
        return showToast("alert", `${file.name} was not uploaded: ${request.responseText || "no response"}`)
      }
      toast.replaceChildren()
      sendAction(input.dataset.action, request.responseText)
    }
    request.open("PUT", `/upload?${new URLSearchParams({ name: file.name })}`)
    request.send(file)
  }

  root.addEventListener("click", (event) => {
    const control = event.target.closest("button[data-action], summary[data-action]")
    if (!control) return
    event.preventDefault()
    if (event.detail < 2) sendAction(control.dataset.action)  // a double click acts once
  })
  root.addEventListener("input", ({ target }) => {
    if (target.type === "range" && target.dataset.action) sendAction(target.dataset.action, target.value)
    if (target.type === "text") uncommittedInput = target
  })
  root.addEventListener("focusout", () => (uncommittedInput = null))
  root.addEventListener("change", ({ target }) => {
    const control = target.closest("[data-action]")
    uncommittedInput = null
    if (!control || target.type === "range") return
    if (target.type === "file") return upload(target)
    const checkedValues = [...control.querySelectorAll("input:checked")].map((input) => input.value)
    const value = control !== target ? checkedValues : target.type === "checkbox" ? target.checked : target.value
    sendAction(control.dataset.action, value)
  })
  root.addEventListener("keydown", ({ target, key }) => {
    if (target.role !== "tab") return
    const tabs = [...target.parentNode.children], index = tabs.indexOf(target)
    const tab = tabs.at({ ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[key] ?? index)
    if (tab !== target) tab.focus(), tab.click()
  })

  return {
    disconnect,
    showPage(page) {
      root.replaceChildren(...page.getElementById("page").childNodes)
      toast.replaceChildren()
      document.title = page.title
      document.documentElement.dataset.theme = page.documentElement.dataset.theme
      document.getElementById("main").focus()
    },
    connect(bokehDocument) {
      const { MessageSentEvent } = Bokeh.require("document/events")
      send = (message) => bokehDocument._trigger_on_change(new MessageSentEvent(bokehDocument, "workbench", message))
      bokehDocument.on_message("workbench", receive)
      pendingMessages.forEach(send)
      sendAction("")  // requests the current state
    },
    showConnectionLost() {
      const button = Object.assign(document.createElement("button"), { textContent: "Reload" })
      button.onclick = () => location.reload()
      const text = "The connection to the server is lost, so this page is out of date and its controls do nothing."
      showToast("alert", `${text} Check that the app is running. `, button)
    },
  }
})()
