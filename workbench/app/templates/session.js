// Connects a page to its Bokeh session, and follows links without a reload, which would evaluate and compile
// Bokeh's scripts again. The server builds every page from its URL, also for Back and Forward.
(() => {
  let session = null, elements = [], navigation

  // Bokeh reads CSS for every visual property and label, which forces a style recalculation each time.
  Bokeh.require("core/visuals/visual").VisualProperties.prototype._get_css_value = () => ""
  Object.defineProperty(Bokeh.require("models/plots/plot_canvas").PlotView.prototype, "base_font_size", { value: 13 })
  // So does writing a stylesheet, which Bokeh does for every renderer after every paint.
  Bokeh.require("core/dom").InlineStyleSheet.prototype._update = function (css) {
    if (this.el.textContent !== css) this.el.textContent = css
  }

  async function openSession(page) {
    const { dataset, children } = page.getElementById("session"), url = Bokeh.require("embed/server")._get_ws_url()
    const next = await Bokeh.require("client/connection").pull_session(url, dataset.token, location.search.slice(1))
    session?.document.views_manager?.clear()
    elements.forEach((element) => element.remove())
    if (page !== document) workbench.showPage(page)
    ;[session, elements] = [next, [...children]]
    for (const element of elements) (document.getElementById(`slot-${element.dataset.slotName}`) ?? document.body).append(element)
    Bokeh.documents.splice(0, Infinity, next.document)
    next.document.idle.connect(() => workbench.connect(next.document))
    await Bokeh.embed.add_document_standalone(next.document, document.body, elements)
  }

  // The page stays on screen until the next one has arrived.
  function closeSession() {
    session?.close()
    Bokeh.documents.length = 0
    workbench.disconnect()
  }

  const listResources = (page) => [...page.querySelectorAll("script[src], link[rel=stylesheet]")].map((e) => e.src || e.href)

  async function loadPage() {
    const response = await fetch(location.href)
    const page = new DOMParser().parseFromString(await response.text(), "text/html"), loaded = listResources(document)
    if (!listResources(page).every((url) => loaded.includes(url))) throw new Error("the page needs other scripts")
    await openSession(page)
  }

  // A reload shows what went wrong, such as the login form.
  function navigate() {
    closeSession()
    navigation = navigation.then(closeSession).then(loadPage).catch(() => location.reload())
  }

  document.getElementById("page").addEventListener("click", (event) => {
    const link = event.target.closest("a[href]")
    const isModified = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey
    if (link?.origin !== location.origin || link.target || link.hasAttribute("download") || isModified) return
    event.preventDefault()
    history[link.href === location.href ? "replaceState" : "pushState"](null, "", link.href)
    navigate()
  })
  addEventListener("popstate", navigate)
  addEventListener("pageshow", (event) => event.persisted && location.reload())
  navigation = openSession(document).catch(workbench.showConnectionLost)
})()
